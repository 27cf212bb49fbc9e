"""The tables of a policy, each as a frozen struct that validates itself. `policy.keys` explains their annotations."""
