"""The surrogate model: a Gaussian process over the configs of all tasks.

Notation, for the whole package:

    x      a config as a row of numbers (encoding.py), some of which follow from the task's launch grid (launch_grid.py)
    y      its loss above its task's best, compressed and standardised (history.py); lower is better
    s, t   tasks; g(s, t) is the vector of their differences in shape, dtype and GPU
    p      a component of the covariance: the broad one, which most tasks share, or the fine one

    k((x, s), (x', t)) = sum over p of  v_p a_s a_t exp(-|(x - x') / l_p|^2 - d_p(s, t))  +  c + b [s = t]
    d_p(s, t)          = w_p . g(s, t) + (u_ps + u_pt) [s != t]

The hyperparameters are the signal variances v, the length scales l, the task amplitudes a, the weights w of the task
differences, the task-specific distances u, the variance b of a task's mean, and the noise variance n. An observation
of task s has the noise (n + jitter) a_s^2. They are fitted by gradient ascent on the log marginal likelihood, under
log-normal priors (process.py). Failures and compile times have linear models of their own (model.py).
"""
