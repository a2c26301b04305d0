"""Finding where two runs first differ.

`fingerprints` compares any two run folders without torch, for `status` and `report`. `traces` compares two trials of
`verify` batch by batch and tensor by tensor.
"""
