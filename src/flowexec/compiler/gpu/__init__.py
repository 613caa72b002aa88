"""The passes for a program that uses a GPU. No other program loads or pays for them."""
