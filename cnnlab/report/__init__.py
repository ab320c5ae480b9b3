"""Pictures of a run and of a model.

record.py       what a report is made from; agreement.py checks that its parts belong together
page.py         report.html; scores.py and gallery.py give it their sections
comparison.py   several runs side by side: trials.py reads them, groups.py joins their seeds,
                differences.py finds the keys that differ, and comparison_page.py is the page
saving.py       writes a page, but never over a user's own file
curves.py       plots that a notebook shows
visualize.py    one image's feature maps, and gradcam.py's overlay
charts.py       plots, with matplotlib, which plotting.py imports
pictures.py     arrays as images
markup.py       HTML, in which users' text stays text; style.py is its CSS
"""
