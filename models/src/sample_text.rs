/// Ordinary text, short to long, for the check at load and for benchmarks that are given no file.
pub const SAMPLE_TEXTS: [&str; 8] = [
    "Hello",
    "When does the last ferry leave for the island?",
    "Größe 42, 3½ kg — 東京 and Москва (2nd ed.)!",
    "The pump stops after about ten minutes, and the display shows error E4 until it is unplugged.",
    "Which planets can be seen without a telescope in early spring?",
    "Let the dough rest overnight in a cold place. The slow rise gives the yeast time to work, and the crust comes \
     out darker and thinner than it does after two hours in a warm kitchen.",
    "The council voted on Tuesday to close the old bridge to lorries, after engineers found cracks in two of its five \
     arches. Buses will be sent round by the ring road, which adds about twelve minutes to the journey. Repairs are \
     expected to begin in March and to last until the end of the following year.",
    "A glacier moves in two ways. The ice deforms under its own weight, so that the surface travels faster than the \
     base, and where meltwater reaches the bed the whole mass can slide. Sliding varies with the seasons and even with \
     the time of day, because the pressure of the water rises whenever more of it arrives than the channels under the \
     ice can carry away. Surveyors once measured this with rows of stakes; today they compare satellite images taken a \
     few days apart.",
];
