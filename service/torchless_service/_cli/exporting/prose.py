"""The text of an export's samples. It varies in subject, length and tone, as callers' texts do."""

PARAGRAPHS = (
    "The first lighthouse on the point was built of timber, and it lasted eleven winters before a storm took it. The "
    "town replaced it with a granite tower, whose blocks were cut to interlock so that the waves would press them "
    "together. Three keepers lived there in turns. They trimmed the wick every four hours, wound the clockwork that "
    "turned the lens, and wrote the weather in a log that is now kept in the county library. The light was automated "
    "in 1974, and the last keeper stayed on for a year because he did not trust the machine. Today the cottages are "
    "let to visitors, who mostly come for the seals.",
    "A database index works much like the index of a book. Instead of reading every row to find the ones that match "
    "a query, the engine looks the value up in a sorted tree and follows a pointer to the right page. Reads become "
    "far faster, but every insert and update now has to change the tree as well, so a table with many indexes is slow "
    "to write. Before you add one, run the query with EXPLAIN and check whether it really scans the whole table. For "
    "example:\n\n    CREATE INDEX orders_by_day ON orders (customer_id, created_at);\n\nThe order of the columns "
    "matters, because the tree is sorted by the first one.",
    '"You said it would only take an hour," Mara whispered. Her brother did not answer. He was holding the map upside '
    "down, and they both knew it. The path had narrowed to a line of flattened grass, the sun was already behind the "
    'ridge, and somewhere below them a dog had started to bark. "If there is a dog, there is a farm," he said at '
    "last, folding the map into his pocket. She thought about the sandwiches that they had eaten at ten in the "
    "morning, and about what their mother would say. Then she tightened her laces and followed him down the hill.",
    "The central bank held interest rates at 3.25% on Thursday, saying that inflation had eased but that wages were "
    "still rising faster than it would like. Two of the nine members voted for a cut. Shares in builders and "
    "retailers fell after the announcement, while the currency gained half a cent against the dollar. Economists now "
    "expect the first reduction in the spring, provided that energy prices stay where they are. Small firms say they "
    "cannot wait that long: a survey published last week found that one in five had put off hiring, and that one in "
    "ten had missed a payment on a loan.",
)

QUESTION = "Why does bread rise, and what should I do if mine stays flat?"
ANSWER = (
    "Bread rises because yeast feeds on the sugars in the dough and gives off carbon dioxide, which the gluten traps "
    "in small bubbles. If your loaf stays flat, try these steps:\n\n1. Check that the yeast is alive by stirring it "
    "into warm water with a little sugar.\n2. Knead until the dough stretches without tearing.\n3. Leave it somewhere "
    "warm until it has doubled in size."
)

_QUERIES_WITH_ANSWERS = (
    ("when was the lighthouse automated", PARAGRAPHS[0]),
    ("do indexes slow down writes?", PARAGRAPHS[1]),
    ("Did the central bank change interest rates?", PARAGRAPHS[3]),
    (QUESTION, ANSWER),
    ("reset my password", "Choose Forgot password on the sign-in page, and we will email you a link within a minute."),
    ("how far away is the moon", "The Moon orbits the Earth at an average distance of about 384,000 kilometres."),
    ("symptoms of iron deficiency", "People who lack iron often feel tired, look pale and get short of breath."),
    ("Can I return shoes that I have worn?", "Items may be returned within 30 days if they are unworn and boxed."),
    ("python reverse a list", "Call items.reverse() to do it in place, or write items[::-1] to get a copy."),
    ("best time to plant tulips", "Put tulip bulbs in the ground in late autumn, once the soil has cooled."),
    ("What is offside in football?", "An attacker may not be behind the last defender when the ball is passed."),
    ("notice period for ending a lease", "Either party may end this agreement by giving two months' written notice."),
)

_REMARKS = (
    "Thanks!",
    "wireless headphones",
    "A warm, funny and beautifully acted film that I would happily watch again.",
    "The plot makes no sense and the jokes fall flat. Two hours I will never get back.",
    "Not bad, though not as good as the first one.",
    "Delivery was late, the box was crushed, and nobody answers the phone!!",
    "omg this is the best pizza ive had in years \N{SLICE OF PIZZA}",
    "Order #48213 shipped on 12 March and should arrive in 3-5 working days.",
    "TypeError: cannot read properties of undefined (reading 'length')",
    "Le train pour Lyon partira avec vingt minutes de retard.",
    "Könnten Sie mir bitte die Rechnung für Oktober noch einmal schicken?",
    "¿Dónde está la farmacia más cercana?",
    "Завтра будет холодно, возьми тёплую куртку.",
    "这家餐厅的菜很好吃。",
    "Plants use sunlight to turn water and carbon dioxide into sugar, and release oxygen as they do so.",
    PARAGRAPHS[2],
)

TEXTS = (*(text for pair in _QUERIES_WITH_ANSWERS for text in pair), *_REMARKS)

QUERIES_WITH_DOCUMENTS = tuple(
    (query, _QUERIES_WITH_ANSWERS[index - offset][1])
    for index, (query, _) in enumerate(_QUERIES_WITH_ANSWERS)
    for offset in (0, 1, 5)
)
"""Each query with its own answer, and with two that belong to others."""
