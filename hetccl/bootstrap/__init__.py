"""How processes find each other through torch's store, and open authenticated connections."""
