"""The parts that agents are made of. `ringrl.parts` lists the public ones."""
