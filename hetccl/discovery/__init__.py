"""Works out a group's domains, border ranks and slot sizes from its ranks' peer infos."""
