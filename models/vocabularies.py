"""Vocabularies for `category` features. A model file stores its own copy, so a change here affects only new models."""

ONE_BYTE_CODES = tuple(range(1, 256))

# Data and query types, the assigned range from URI (256) on, and TA and DLV.
DNS_RECORD_TYPES = (*range(1, 272), 32768, 32769)

_PORTS_BY_PURPOSE = {
    "small services": (1, 7, 9, 11, 13, 17, 19, 37, 43, 70, 79, 113),
    "remote access": (22, 23, 177, 512, 513, 514, 623, 992, 1494, 2222, 2323, 3283, 3389, 5555, 5900, 5901, 5938, 5985,
                      5986, 6000),
    "files and printing": (20, 21, 69, 111, 115, 135, 137, 138, 139, 445, 515, 548, 593, 631, 873, 989, 990, 2049, 3260,
                           9100),
    "mail and chat": (25, 109, 110, 119, 143, 194, 465, 563, 587, 993, 995, 5222, 5223, 5228, 6667, 6697),
    "web and proxies": (80, 81, 82, 88, 443, 591, 1080, 3000, 3128, 5000, 8000, 8008, 8009, 8080, 8081, 8088, 8443,
                        8888, 9000, 9001, 9090, 9443),
    "naming, time and discovery": (42, 53, 67, 68, 123, 319, 320, 427, 546, 547, 853, 1900, 3702, 5351, 5353, 5355),
    "management and routing": (161, 162, 179, 199, 520, 521, 601, 646, 830, 2055, 4739, 6343, 6514, 7547, 8291, 8728,
                               10050, 10051),
    "authentication": (49, 389, 464, 636, 749, 1812, 1813, 3268),
    "tunnels": (500, 1194, 1701, 1723, 3478, 3544, 4500, 4789, 51820),
    "databases and queues": (1433, 1434, 1521, 2375, 3306, 5432, 6379, 8086, 9092, 9200, 11211, 27017),
    "media and cameras": (554, 1720, 1935, 5004, 5060, 5061, 8554, 34567, 37777),
    "IoT messaging and devices": (1883, 1884, 5540, 5671, 5672, 5683, 5684, 6053, 6668, 8123, 8883, 9999, 37215, 49152,
                                  52869),
    "industrial control": (102, 502, 789, 802, 1089, 1090, 1091, 1911, 1962, 2404, 2455, 3671, 4059, 4712, 4840, 4843,
                           4911, 5006, 5007, 5094, 9600, 18245, 18246, 19999, 20000, 20547, 34962, 34963, 34964, 34980,
                           44818, 47808, 48898),
    "peer-to-peer, mining and shells": (3333, 4444, 6881, 6969, 8333, 51413),
}  # fmt: skip

SERVICE_PORTS = tuple(sorted({port for ports in _PORTS_BY_PURPOSE.values() for port in ports}))
