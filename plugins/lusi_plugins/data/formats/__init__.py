"""Table file formats. Each yields cells with the types and declarations of the file."""
