"""These modules connect streampack to trainers. Each imports its own framework, so import the one that you use."""
