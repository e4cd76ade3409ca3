"""Array operations with NumPy's meaning, from which every front end builds its graph."""
