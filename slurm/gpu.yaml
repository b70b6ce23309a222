# A site file: copy it, and fill in your cluster's names. docs/reference.md lists every key.
partition: gpu
# account: my-project
nodes: 2
gpus: 8            # per node, like cpus and memory
cpus: 64
memory: 400G
time: "24:00:00"   # a job that reaches this checkpoints and requeues itself
grace: 300         # seconds before the limit at which it begins to
setup: []          # shell lines to run first, such as: module load cuda
env: {}
# interface: ib0
# directives: [--constraint=h100]
stages:            # by a stage's name or kind; each entry changes the values above
  data: {partition: cpu, nodes: 1, gpus: 0, memory: 128G}   # more nodes share a large corpus
  evaluate: {nodes: 1, time: "2:00:00"}
