"""The built-in ops, by family. Importing a family registers its ops."""
