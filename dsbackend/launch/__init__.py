"""Starts a job: `dsbackend run`. Each machine's ranks run under torch's elastic agent.

resources     hostfiles and filters, to a list of nodes
variables     `.deepspeed_env`, and what else travels to other machines
job           the plan that every node gets
ssh           starts `node` on each machine, and stops them all together
node          one machine's side: runs the agent, and again after a failure
coordination  what the nodes tell each other
failure       which rank failed first, and why
rank          prepares one rank's process, then becomes the user's program
"""
