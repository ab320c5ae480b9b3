"""Pictures of a run and of a model.

record.py       what a report is made from, and whether its parts belong together
page.py         report.html; scores.py, masks.py, layers.py and gallery.py give it their sections
comparison.py   several runs side by side; runs.py reads them and joins their seeds
visualize.py    one image's feature maps, and its Grad-CAM
charts.py       plots; with diagram.py, the only module that loads matplotlib as it is imported
diagram.py      the drawing of a network, and the plot of its health
pictures.py     arrays as images
markup.py       HTML, in which users' text stays text, and its CSS
"""
