// Where a work-item stands. A team shares each row, or one piece of it, and a group holds several teams.
#define PLACE(name, index) Place name = origin; LOCATE(name, reduced, 0, REDUCED, index)
const uint id = get_local_id(0), team = 1 << shape.team_bits, teams = GROUP >> shape.team_bits;
const uint member = COLUMNS ? id >> (GROUP_BITS - shape.team_bits) : id & (team - 1);
const uint spacing = COLUMNS ? teams : 1, leader = id - member * spacing;
const uint piece = quotient(get_group_id(0), shape.blocks), block = get_group_id(0) - piece * shape.blocks.size;
const uint row = block * teams + (COLUMNS ? id & (teams - 1) : id >> shape.team_bits);
const uint first = piece * shape.piece, last = min(shape.length, first + shape.piece) - 1;
// A team past the last row has no elements, but has to reach every barrier.
const bool active = row < shape.rows;
const uint end = active ? last + 1 : first;

Place origin;
EACH(slot, SLOTS) origin.at[slot] = (int)piece * shape.piece_stride[slot];
LOCATE(origin, kept, 0, KEPT, min(row, shape.rows - 1))
