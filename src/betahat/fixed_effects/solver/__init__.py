"""Solve the normal equations of the fixed effects, D′WD a = D′WZ, from group sums alone.

D holds the dummies and slopes of all effects, and W the weights. Partition D = [D₁ D₂], where D₁ is the effect with the
most parameters. Its slopes are orthogonalized within groups, so A = D₁′WD₁ is diagonal. With B = D₁′WD₂, C = D₂′WD₂
and the right-hand side (b₁, b₂), block elimination gives

    (C − B′A⁻B) a₂ = b₂ − B′A⁻b₁,        a₁ = A⁻(b₁ − B a₂).

The Schur complement C − B′A⁻B is singular but the system is consistent, so preconditioned conjugate gradients converge
to a solution. D₁ is called the eliminated block, and D₂ the Schur block.

`SchurSystem` multiplies by the complement in one of four forms: a dense matrix if the Schur block is small,
`stored_products` if B is, `condensed` if the Schur block is one large effect and at most one small one, and otherwise
the matrix-free `schur_operator`.
"""
