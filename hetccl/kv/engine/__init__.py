"""The transfer engine, which moves paged KV between servers, and to and from a store.

Start at endpoint.py. Its thread is in loop.py. An offer is served by serving.py, a fetch is made by
fetching.py, and loads and saves by storing.py. All of them copy by the plans of plans.py.
"""
