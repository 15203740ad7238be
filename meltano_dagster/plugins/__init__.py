"""Getting plugins: definitions from the Hub, and a virtual environment for each."""
