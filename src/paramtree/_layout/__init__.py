"""What follows from paths, tags and shapes alone. Nothing here touches a value."""
