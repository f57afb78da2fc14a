"""The mechanisms of Foong et al. (2021): a learned Δ, and learners trained to have tight bounds."""
