"""`lowbeam distill`: trains a quantised CMF model, the student, to predict as its original, the teacher, does.

The native module hands out each tensor as planes of levels and scales, and takes them back, so nothing here knows a
codec. `student` makes dense weights of those planes, and `models` runs transformers' model with them in place of the
teacher's own. `corpus` has the tokens, `trainer` the loop, and `run` the whole from the files to the report. Only
`command` and `settings` can be imported without PyTorch.
"""
