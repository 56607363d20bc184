"""`diagnose` runs the user's own model in PyTorch, beside a float32 reference.

preserving, shadows    undo what a step changes; follow each kernel with a float32 shadow
comparing              measure a tensor, or a choice, against its shadow
calls, op_records      note each op that the model calls; give it traits and a reason
forward, gradients     turn the calls and the backward pass into a program
state                  judge buffers and the optimizer's update
running, replayer      one run; all the runs that the verdicts and the search ask for
detours, progress      check the shadows against a separate float32 run; show signs of life
patches, fix, edits    change the model; say how
"""
