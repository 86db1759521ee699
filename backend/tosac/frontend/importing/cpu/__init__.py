"""CPU operators in terms of mid operators, for the CPU. Only a split model pays for this."""
