"""Reading traced functions, and running them again in another way."""
