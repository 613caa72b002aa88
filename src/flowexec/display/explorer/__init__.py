"""The interactive view of a graph: one HTML page that needs no other file and no network.

`content` turns the graph's tree into JSON, `page` puts that into the page with the script and the
styles beside it here, and the script lays out whichever groups are open.
"""

from flowexec.display.explorer.page import Explorer

__all__ = ["Explorer"]
