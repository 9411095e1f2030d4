"""Make a model keep the documents of a packed row apart, and find out whether it does.

`models.isolate` is the way in. It tries each `fit` on the `probe`, and the best fit runs `attention` by segment.
"""
