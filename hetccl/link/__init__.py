"""Links between ranks: the contract that a transport meets, and the buffers that links take."""
