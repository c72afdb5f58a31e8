#include "data/unicode.hpp"

#include <algorithm>
#include <array>

namespace anybatch {
namespace {

struct Mark {
  std::string_view combining;
  std::string_view letters;  ///< After each space, a letter with the mark and then that letter without it.
};

constexpr auto marks = std::to_array<Mark>({
    {"\u0300",
     " ÀA ÈE ÌI ÒO ÙU àa èe ìi òo ùu ǛÜ ǜü ǸN ǹn ЀЕ ЍИ ѐе ѝи ḔĒ ḕē"
     " ṐŌ ṑō ẀW ẁw ẦÂ ầâ ẰĂ ằă ỀÊ ềê ỒÔ ồô ỜƠ ờơ ỪƯ ừư ỲY ỳy"},
    {"\u0301",
     " ÁA ÉE ÍI ÓO ÚU ÝY áa ée íi óo úu ýy ĆC ćc ĹL ĺl ŃN ńn ŔR ŕr"
     " ŚS śs ŹZ źz ǗÜ ǘü ǴG ǵg ǺÅ ǻå ǼÆ ǽæ ǾØ ǿø ΆΑ ΈΕ ΉΗ ΊΙ ΌΟ ΎΥ"
     " ΏΩ ΐϊ άα έε ήη ίι ΰϋ όο ύυ ώω ϓϒ ЃГ ЌК ѓг ќк ḈÇ ḉç ḖĒ ḗē ḮÏ"
     " ḯï ḰK ḱk ḾM ḿm ṌÕ ṍõ ṒŌ ṓō ṔP ṕp ṸŨ ṹũ ẂW ẃw ẤÂ ấâ ẮĂ ắă ẾÊ"
     " ếê ỐÔ ốô ỚƠ ớơ ỨƯ ứư"},
    {"\u0302",
     " ÂA ÊE ÎI ÔO ÛU âa êe îi ôo ûu ĈC ĉc ĜG ĝg ĤH ĥh ĴJ ĵj ŜS ŝs"
     " ŴW ŵw ŶY ŷy ẐZ ẑz ẬẠ ậạ ỆẸ ệẹ ỘỌ ộọ"},
    {"\u0303",
     " ÃA ÑN ÕO ãa ñn õo ĨI ĩi ŨU ũu ṼV ṽv ẪÂ ẫâ ẴĂ ẵă ẼE ẽe ỄÊ ễê"
     " ỖÔ ỗô ỠƠ ỡơ ỮƯ ữư ỸY ỹy"},
    {"\u0304",
     " ĀA āa ĒE ēe ĪI īi ŌO ōo ŪU ūu ǕÜ ǖü ǞÄ ǟä ǠȦ ǡȧ ǢÆ ǣæ ǬǪ ǭǫ"
     " ȪÖ ȫö ȬÕ ȭõ ȰȮ ȱȯ ȲY ȳy ӢИ ӣи ӮУ ӯу ḠG ḡg ḸḶ ḹḷ ṜṚ ṝṛ"},
    {"\u0306",
     " ĂA ăa ĔE ĕe ĞG ğg ĬI ĭi ŎO ŏo ŬU ŭu ЎУ ЙИ йи ўу ӁЖ ӂж ӐА ӑа"
     " ӖЕ ӗе ḜȨ ḝȩ ẶẠ ặạ"},
    {"\u0307",
     " ĊC ċc ĖE ėe ĠG ġg İI ŻZ żz ȦA ȧa ȮO ȯo ḂB ḃb ḊD ḋd ḞF ḟf ḢH"
     " ḣh ṀM ṁm ṄN ṅn ṖP ṗp ṘR ṙr ṠS ṡs ṤŚ ṥś ṦŠ ṧš ṨṢ ṩṣ ṪT ṫt ẆW"
     " ẇw ẊX ẋx ẎY ẏy ẛſ"},
    {"\u0308",
     " ÄA ËE ÏI ÖO ÜU äa ëe ïi öo üu ÿy ŸY ΪΙ ΫΥ ϊι ϋυ ϔϒ ЁЕ ЇІ ёе"
     " їі ӒА ӓа ӚӘ ӛә ӜЖ ӝж ӞЗ ӟз ӤИ ӥи ӦО ӧо ӪӨ ӫө ӬЭ ӭэ ӰУ ӱу ӴЧ"
     " ӵч ӸЫ ӹы ḦH ḧh ṎÕ ṏõ ṺŪ ṻū ẄW ẅw ẌX ẍx ẗt"},
    {"\u0309",
     " ẢA ảa ẨÂ ẩâ ẲĂ ẳă ẺE ẻe ỂÊ ểê ỈI ỉi ỎO ỏo ỔÔ ổô ỞƠ ởơ ỦU ủu"
     " ỬƯ ửư ỶY ỷy"},
    {"\u030A", " ÅA åa ŮU ůu ẘw ẙy"},
    {"\u030B", " ŐO őo ŰU űu ӲУ ӳу"},
    {"\u030C",
     " ČC čc ĎD ďd ĚE ěe ĽL ľl ŇN ňn ŘR řr ŠS šs ŤT ťt ŽZ žz ǍA ǎa"
     " ǏI ǐi ǑO ǒo ǓU ǔu ǙÜ ǚü ǦG ǧg ǨK ǩk ǮƷ ǯʒ ǰj ȞH ȟh"},
    {"\u030F", " ȀA ȁa ȄE ȅe ȈI ȉi ȌO ȍo ȐR ȑr ȔU ȕu ѶѴ ѷѵ"},
    {"\u0311", " ȂA ȃa ȆE ȇe ȊI ȋi ȎO ȏo ȒR ȓr ȖU ȗu"},
    {"\u031B", " ƠO ơo ƯU ưu"},
    {"\u0323",
     " ḄB ḅb ḌD ḍd ḤH ḥh ḲK ḳk ḶL ḷl ṂM ṃm ṆN ṇn ṚR ṛr ṢS ṣs ṬT ṭt"
     " ṾV ṿv ẈW ẉw ẒZ ẓz ẠA ạa ẸE ẹe ỊI ịi ỌO ọo ỢƠ ợơ ỤU ụu ỰƯ ựư"
     " ỴY ỵy"},
    {"\u0324", " ṲU ṳu"},
    {"\u0325", " ḀA ḁa"},
    {"\u0326", " ȘS șs ȚT țt"},
    {"\u0327",
     " ÇC çc ĢG ģg ĶK ķk ĻL ļl ŅN ņn ŖR ŗr ŞS şs ŢT ţt ȨE ȩe ḐD ḑd"
     " ḨH ḩh"},
    {"\u0328", " ĄA ąa ĘE ęe ĮI įi ŲU ųu ǪO ǫo"},
    {"\u032D", " ḒD ḓd ḘE ḙe ḼL ḽl ṊN ṋn ṰT ṱt ṶU ṷu"},
    {"\u032E", " ḪH ḫh"},
    {"\u0330", " ḚE ḛe ḬI ḭi ṴU ṵu"},
    {"\u0331", " ḆB ḇb ḎD ḏd ḴK ḵk ḺL ḻl ṈN ṉn ṞR ṟr ṮT ṯt ẔZ ẕz ẖh"},
    {"\u3099",
     " がか ぎき ぐく げけ ごこ ざさ じし ずす ぜせ ぞそ だた ぢち づつ でて どと ばは びひ ぶふ べへ ぼほ"
     " ゔう ゞゝ ガカ ギキ グク ゲケ ゴコ ザサ ジシ ズス ゼセ ゾソ ダタ ヂチ ヅツ デテ ドト バハ ビヒ ブフ"
     " ベヘ ボホ ヴウ ヷワ ヸヰ ヹヱ ヺヲ ヾヽ"},
    {"\u309A", " ぱは ぴひ ぷふ ぺへ ぽほ パハ ピヒ プフ ペヘ ポホ"},
});

// Hangul's syllables are numbered by their leading consonant, their vowel and their trailing consonant or none.
constexpr int first_syllable = 0xAC00;
constexpr int leads = 19;
constexpr int vowels = 21;
constexpr int trails = 28;

bool continues_letter(char byte) { return (byte & 0xC0) == 0x80; }

std::string three_bytes(int code) {
  return {static_cast<char>(0xE0 | code >> 12), static_cast<char>(0x80 | (code >> 6 & 0x3F)),
          static_cast<char>(0x80 | (code & 0x3F))};
}

std::string parts_of(std::string_view letter) {
  if (letter.size() == 1) return std::string(letter);
  if (letter.size() == 3 && (letter[0] & 0xF0) == 0xE0) {
    const int syllable = ((letter[0] & 0xF) << 12 | (letter[1] & 0x3F) << 6 | (letter[2] & 0x3F)) - first_syllable;
    if (syllable >= 0 && syllable < leads * vowels * trails) {
      return three_bytes(0x1100 + syllable / trails / vowels) + three_bytes(0x1161 + syllable / trails % vowels) +
             (syllable % trails > 0 ? three_bytes(0x11A7 + syllable % trails) : "");
    }
  }
  const std::string key = ' ' + std::string(letter);
  for (const auto& [combining, letters] : marks) {
    const std::size_t at = letters.find(key);
    if (at == std::string_view::npos) continue;
    const std::string_view rest = letters.substr(at + key.size());
    if (!continues_letter(rest.front())) return parts_of(rest.substr(0, rest.find(' '))).append(combining);
  }
  return std::string(letter);
}

}  // namespace

std::string decomposed(std::string_view text) {
  std::string result;
  while (!text.empty()) {
    const auto size = std::ranges::find_if_not(text.begin() + 1, text.end(), continues_letter) - text.begin();
    result += parts_of(text.substr(0, size));
    text.remove_prefix(size);
  }
  return result;
}

}  // namespace anybatch
