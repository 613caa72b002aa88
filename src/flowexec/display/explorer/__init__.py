"""This package makes the interactive view of a graph: one self-contained HTML page.

`content` turns the graph's tree into data, and `page` puts that into `page.html` with the styles
and the scripts in this folder. The scripts lay out and paint whichever groups are open. Start with
`main.js`, and then read `graph.js`, `layout.js` and `painting.js`.
"""
