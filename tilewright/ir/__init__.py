"""What is computed: types, expressions, workloads and their reference meaning."""
