"""What runs in the environments of the warehouses' emulators, and of the loaders that use them."""
