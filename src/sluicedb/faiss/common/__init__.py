"""What the whole Faiss module uses: its errors, its checks of arguments, and stand-ins for what only Faiss has."""
