"""`twostroke sweep`: several configurations at several concurrencies, and their Pareto front."""
