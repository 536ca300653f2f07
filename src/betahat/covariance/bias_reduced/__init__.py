"""CR2 and CR3, and Satterthwaite's degrees of freedom. `estimator` gives the formulas."""
