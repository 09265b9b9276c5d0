package wire

import "time"

// Properties are those of a track or an object, as they are on the wire, so that
// a relay passes on the ones that it does not know.
type Properties []byte

const (
	propertyMaxCacheDuration = 0x04
	propertyPriority         = 0x0E
	propertyGroupOrder       = 0x22
	propertyDynamicGroups    = 0x30

	firstMandatory, lastMandatory = 0x4000, 0x7FFF

	defaultPriority = 128
)

// CacheFor returns the properties of a track whose objects may be cached for d.
func CacheFor(d time.Duration) Properties {
	return AppendVarint(Properties{propertyMaxCacheDuration}, uint64(d.Milliseconds()))
}

// CacheDuration returns for how long a track's objects may be cached, but no more than limit.
func (p Properties) CacheDuration(limit time.Duration) time.Duration {
	most := uint64(limit.Milliseconds())
	return time.Duration(min(p.number(propertyMaxCacheDuration, most), most)) * time.Millisecond
}

// Priority returns the publisher priority of a track's objects that state none.
func (p Properties) Priority() uint8 { return uint8(p.number(propertyPriority, defaultPriority)) }

// Mandatory reports whether a track needs an extension (§2.5.1). We support none.
func (p Properties) Mandatory() (found bool) {
	d := decoder{b: p}
	d.pairs(func(key, _ uint64, _ []byte) { found = found || key >= firstMandatory && key <= lastMandatory })
	return found
}

func (p Properties) number(requestedKey, value uint64) uint64 {
	d := decoder{b: p}
	d.pairs(func(key, number uint64, _ []byte) {
		if key == requestedKey {
			value = number
		}
	})
	return value
}

// pairs reads key-value pairs to the end (§1.4.3). An even key has a number, an odd one bytes.
func (d *decoder) pairs(each func(key, number uint64, data []byte)) {
	for key := uint64(0); len(d.b) > 0; {
		if key = d.add(key, d.varint(), 0); key%2 == 0 {
			each(key, d.varint(), nil)
		} else {
			each(key, 0, d.bytes(maxPayload))
		}
	}
}

// properties checks that b is a list of properties.
func (d *decoder) properties(b []byte) Properties {
	if len(b) == 0 {
		return nil
	}
	list := decoder{b: b}
	list.pairs(func(key, number uint64, _ []byte) {
		list.require(key != propertyPriority || number <= 255, "a priority is above 255")
		list.require(key != propertyGroupOrder || number == 1 || number == 2, "no such group order")
		list.require(key != propertyDynamicGroups || number <= 1, "DYNAMIC_GROUPS is neither 0 nor 1")
	})
	if list.err != nil {
		d.fail(list.err)
	}
	return b
}
