"""The file broker, which checks and makes a workload's writes to host folders. The kernel refuses direct writes."""
