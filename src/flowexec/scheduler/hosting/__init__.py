"""The kernels that a session has constructed, and the checks of what they give."""
