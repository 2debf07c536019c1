"""Links between ranks: the interface of a transport, and how links are chosen, sized and made."""
