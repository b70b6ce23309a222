# Two nodes without GPUs, in the default partition: enough to try polymt on a cluster.
nodes: 2
cpus: 4
time: "1:00:00"
grace: 60
