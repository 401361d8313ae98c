"""Where a pipeline stands, and how that is stored.

A `position` names the waiting samples by `origins`, and knows the dataset's order by `fingerprints`. `saved` and
`pickles` are the stored forms. `migrations`, `audit` and `old_pickles` only read what earlier releases stored.
"""
