"""What the whole Faiss module uses: its errors, its checks of arguments, and placeholders for what only Faiss has."""
