"""The Dim logic of compile boundaries and of other ragged layouts, which the frameworks' packages share."""
