"""The file itself, as importing and saving both know it. Nothing here knows of a `Graph`."""
