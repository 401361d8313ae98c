"""What applies the stages' rules: to an epoch's lengths (plan, deal, orders), or to data as it comes (inputs, flow)."""
