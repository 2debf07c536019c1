"""From what each rank says of itself to the group's domains, border ranks and slot sizes."""
