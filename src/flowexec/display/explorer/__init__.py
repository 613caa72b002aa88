"""The interactive view of a graph: one HTML page that needs no other file and no network.

`content` turns the graph's tree into data, and `page` puts that into `page.html` with the styles
and the scripts beside it here. The scripts lay out and paint whichever groups are open.
"""

from flowexec.display.explorer.page import Explorer

__all__ = ["Explorer"]
