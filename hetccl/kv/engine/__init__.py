"""The transfer engine, which moves paged KV between servers, and to and from a store.

Start at endpoint.py, and then assembly.py. The engine's thread is in loop.py. Offers are in
leases.py, and the other transfers in fetching.py, loading.py and saving.py. session.py has what two
engines say to each other. All copies follow the plans of plans.py.
"""
