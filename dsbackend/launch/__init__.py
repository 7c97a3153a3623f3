"""Starts a job: `dsbackend run`.

resources     hostfiles and filters, to a list of nodes
devices       a node's slots, to the devices that CUDA_VISIBLE_DEVICES grants
variables     `.deepspeed_env`, and what else travels to other machines
job           the plan that every node gets
ssh           starts `node` on each machine, and stops them all together
node          one machine's side: runs its ranks, and again after a failure
signals       what the launcher has been told, and how long the ranks have
ports         keeps the master port for this job
coordination  what a node needs to know of the others
store         how several nodes tell each other that
elastic       the same for --min_nodes, where torch's elastic agent gathers the nodes that are there
rendezvous    where that agent keeps its state
lease         which of those nodes leads: it hosts the rendezvous, and decides for all
membership    which of them are still in an attempt, and what follows it
pulse         how they notice that one has gone silent
process       one rank's process, seen from the launcher
failure       which rank failed first, and why
rank          prepares one rank's process, then becomes the user's program

torchrun's way of running the ranks is not used. It catches the SIGHUP that nohup has switched off, sends SIGTERM to a
rank's data loaders too, and keeps the master port for itself.
"""
