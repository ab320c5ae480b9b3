"""How the report looks."""

INK, GREY, RULE, BLUE, ORANGE, GREEN = (
    "#1c2430",
    "#5b6675",
    "#dfe3e9",
    "#1f63b5",
    "#d9730d",
    "#1a7f55",
)

STYLE = f"""
:root {{ --ink: {INK}; --grey: {GREY}; --rule: {RULE}; --blue: {BLUE}; --orange: {ORANGE}; }}
"""
STYLE += """
* { box-sizing: border-box; print-color-adjust: exact; }
body {
  max-width: 62rem; margin: 0 auto; padding: 2rem 1rem 3rem; color: var(--ink); background: white;
  font: 16px/1.5 system-ui, "Segoe UI", Helvetica, Arial, sans-serif; overflow-wrap: break-word;
}
h1 { margin: 0; font-size: 2.1rem; line-height: 1.2; }
h2 { margin: 0; font-size: 1.3rem; }
h3 { margin: 1.5rem 0 .4rem; font-size: 1rem; }
section { margin-top: 2.2rem; padding-top: 1.2rem; border-top: 1px solid var(--rule); }
.explanation { max-width: 46rem; margin: .3rem 0 1rem; color: var(--grey); }
.notice {
  padding: .7rem 1rem; border-left: 4px solid var(--orange); background: #fdf4e9;
  white-space: pre-line;
}
summary { margin: .8rem 0; color: var(--blue); cursor: pointer; }
pre { margin: 0; padding: 1rem; overflow-x: auto; background: #f4f6f9; font-size: .82rem; }

.tiles { display: flex; flex-wrap: wrap; gap: .6rem; margin: 1rem 0; white-space: nowrap; }
.tiles div { flex: 1 1 auto; padding: .7rem; border-radius: 8px; background: #f4f6f9; }
.tiles dt { color: var(--grey); font-size: .85rem; }
.tiles dd { margin: 0; font-size: 1.55rem; font-weight: 600; }
.tiles div:first-child dd { color: var(--blue); }

figure { margin: 0; break-inside: avoid; }
figcaption { margin-top: .2rem; color: var(--grey); font-size: .85rem; line-height: 1.35; }
img { display: block; width: 100%; max-width: 42rem; }
.pair, .gallery { display: grid; gap: 1rem 1.5rem; align-items: start; }
.pair { grid-template-columns: repeat(auto-fill, minmax(min(22rem, 100%), 1fr)); }
.gallery { grid-template-columns: repeat(auto-fill, minmax(6.6rem, 1fr)); gap: 1rem .7rem; }
.gallery img { border-radius: 4px; }
.gallery figcaption div { display: flex; gap: .3em; white-space: nowrap; }
.gallery .name { color: var(--ink); font-weight: 600; }
.legend { display: flex; flex-wrap: wrap; gap: .2rem 1rem; margin-bottom: .6rem; }
.swatch { display: inline-block; width: .9em; height: .9em; margin-right: .35em; }
.origin { display: block; font-size: .75rem; overflow-wrap: anywhere; }
.wide img { max-width: none; }
.sample { width: 7rem; margin-bottom: 1rem; }
.name {
  display: inline-block; max-width: min(18rem, 26vw); vertical-align: bottom;
  overflow: hidden; text-overflow: ellipsis; white-space: nowrap;
}

.scroll { overflow-x: auto; }
table { width: 100%; border-collapse: collapse; font-variant-numeric: tabular-nums; }
th, td { padding: .3rem .6rem; text-align: right; white-space: nowrap; }
th { color: var(--grey); font-size: .85rem; font-weight: 600; vertical-align: bottom; }
tr { border-bottom: 1px solid var(--rule); }
th:first-child, td:first-child { padding-left: 0; text-align: left; }
tfoot { font-weight: 600; }
.label { margin-right: .5em; color: var(--grey); font-size: .85em; font-weight: 400; }
.bar {
  display: inline-block; width: 5rem; height: .5rem; margin-left: .6rem; border-radius: 2px;
  background: linear-gradient(to right, var(--blue) var(--share), var(--rule) 0);
}

.runs th { white-space: normal; }
.runs td { font-size: .85rem; white-space: normal; }
.runs td:first-child { min-width: 9rem; overflow-wrap: anywhere; }

.confusion { width: auto; }
.confusion tr { border: 0; }
.confusion th { text-align: center; vertical-align: middle; }
.confusion th:first-child { color: var(--ink); font-size: 1em; text-align: left; }
.confusion thead th:first-child { color: var(--grey); font-size: .85rem; }
.confusion td { width: 4.6rem; height: 2.7rem; border: 2px solid white; text-align: center; }

@media (max-width: 40rem) {
  body { padding-inline: .6rem; }
  table { font-size: .72rem; }
  th, td { padding: .3rem .15rem; }
  thead th, .confusion thead th:first-child { font-size: .65rem; white-space: normal; }
  .bar { display: none; }
  .confusion td { height: 2rem; padding: .1rem; }
}
"""
