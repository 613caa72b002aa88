"""What a value is: its dtype, its shape and its sizes, and how users' data becomes an array."""
