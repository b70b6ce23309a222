# A site where polymt runs inside a container. The run folder and the data must have the same paths inside it.
partition: gpu
nodes: 1
gpus: 4
cpus: 32
time: "12:00:00"
launcher: apptainer exec --nv --bind /scratch polymt.sif
python: python3
