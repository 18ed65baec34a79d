"""Texts for a trained model to copy. They are of different lengths, so that a batch of them is padded."""

PASSAGES = (
    "The ferry to the outer islands leaves the north pier at a quarter past seven, unless the wind is above thirty "
    "knots. Passengers with bicycles should board first and stow them behind the wheelhouse. The crossing takes about "
    "ninety minutes, with one short stop at the lighthouse to deliver mail and fresh water. A small counter on the "
    "lower deck sells coffee, soup and sandwiches, but it accepts only coins. Dogs travel free if they stay on a lead. "
    "In winter the last boat returns before dusk, and anyone who misses it can ask for a bed at the old customs house, "
    "where the harbour master keeps a spare key under the blue flower pot. Tickets are cheaper for those who "
    "live on the islands all year.",
    "To make a loaf of rye bread, stir the starter into warm water on the evening before you plan to bake. Add half of "
    "the flour, cover the bowl with a damp cloth, and leave it near the stove overnight. In the morning, mix in the "
    "salt, the caraway seeds and the remaining flour. The dough will be sticky, so shape it with wet hands rather than "
    "kneading it. Let it rise in a greased tin until small cracks appear on top. Bake it for an hour in a hot oven, "
    "lowering the heat after fifteen minutes. Wrap the finished loaf in a towel and wait a whole day before you cut "
    "it, because the crumb needs time to set. Stored in a cool pantry, it stays good for more than a week.",
    "Our library will close for repairs during the first three weeks of March. Workers are going to replace the roof "
    "above the reading room, which has leaked since the storm last autumn. Books that fall due in that period may be "
    "kept until April without a fine. A van with a few hundred novels and picture books will park beside the market "
    "every Tuesday and Friday afternoon. The chess club moves to the school gymnasium, and the evening lectures on "
    "local history are postponed until spring. We are looking for volunteers who can help us carry the maps and "
    "newspapers down to the cellar. Please leave your name at the front desk if you have a free Saturday. Tea and "
    "biscuits will be served to everyone who comes.",
    "A colony of honey bees survives the cold months by forming a tight ball around its queen. The workers on the "
    "inside shiver their flight muscles to produce heat, while those on the outside press together like a blanket. "
    "From time to time they change places, so that none of them freezes. The cluster creeps slowly upward through the "
    "hive, eating the honey that was gathered in summer. A careful keeper never opens the lid in frost, but lifts one "
    "side of the box to judge its weight. If it feels light, she lays a slab of sugar paste over the frames. On the "
    "first mild day of the year, the bees fly out to look for willow and hazel pollen, and the queen begins to lay "
    "eggs again. By the end of May the family may have grown large enough to swarm.",
)
