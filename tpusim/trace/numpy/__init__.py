"""The rules that trace NumPy's functions, grouped as NumPy's manual groups them."""
