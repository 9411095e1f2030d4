"""The engines that turn text into ids: `tokenizers`, and faster ones that are held to its ids."""
